"""A run's charts: the data that they show, drawn by uPlot in a page or by matplotlib as a picture."""
