"""Times uctk beside the other ways to get the same result, interleaved in one run."""
