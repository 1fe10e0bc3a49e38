"""What several pages share: the state of a browser tab, the sidebar, links and drawing."""
