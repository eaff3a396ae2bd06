"""The host side: find the selected devices, report them, and do what the server asks of them."""
