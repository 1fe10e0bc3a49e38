"""What the pages share: state, controls and layout. The maths is all in actlab."""
