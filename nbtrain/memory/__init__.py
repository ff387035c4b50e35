"""Who holds tensor memory, and how to get it back."""
