"""The process that trains for the dashboard, so that the pages never wait for torch."""
