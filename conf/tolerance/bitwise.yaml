# Any differing bit fails.
policy: bitwise
