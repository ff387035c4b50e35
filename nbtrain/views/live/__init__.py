"""Views of a run that is still going: the widget, a picture, or a line of text. `view` chooses one."""
