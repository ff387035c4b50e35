"""One file for each setting: when it applies, how a trial applies it, and what the user should write."""
