"""Judge an input on one engine or on a range of them. Start reading at `course.py`."""
