"""`data=True`: what a DataLoader does to make its batches, in this process and in its workers."""
