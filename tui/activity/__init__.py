"""Text, times and load on the screen: the views of `traces/activity/`."""
