"""`trace shrink`: reduce a failing input to the smallest scenario that fails in the same way."""
