"""How often each training image is drawn, and in which batch."""
