"""What ranks print and raise, as the user sees it."""
