"""`trace replay --set`: what the recorded traffic would have met under other engine arguments."""
