"""A trace as an operator sees it: times, text and load. It is read by whole columns, and needs no engine."""
