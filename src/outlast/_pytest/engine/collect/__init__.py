"""Which tests run, what their markers ask for, and whether a fork is safe after importing them."""
