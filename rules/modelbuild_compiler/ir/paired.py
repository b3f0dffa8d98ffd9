"""What the schedule and the code of a paired product agree on."""

#: Of one step of the sum. The first two are the pair.
TERMS = 3
#: What follows a padded row of data: a zero, minus the sum of its pairs' products, and its scale.
PAIRS_AT, SCALE_AT = 1, 2
#: Of a float32: its exponent, and the least and the greatest normal power of two whose inverse is one too.
EXPONENT_BITS, LEAST_SCALE_BITS, GREATEST_SCALE_BITS = 0xFF << 23, 1 << 23, 0xFD << 23
