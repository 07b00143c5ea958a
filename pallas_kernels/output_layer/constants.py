"""The constants of an output layer's low-bit copies. docs/internals/screen.md proves the bound on the int8 product."""

MAX_DEPTH = 2**14  # The largest H.
DEPTH_STEP = 128  # H is padded to a multiple of this.
MOST = 127  # The largest magnitude of an int8.
LOW_PLANE = 128  # A state's second int8 counts steps of the first divided by this.
TINY_NORM = 2.0**-40  # No norm counts as less, which covers whatever underflows.
HUGE_NORM = 2.0**40  # A larger one counts as infinite, so no sum that is bounded can overflow.

# The 2-bit copy that drafts use.
PANEL = 64  # Tokens whose codes are stored together.
EXPONENT_BITS = 0x7F800000
LEAST_POWER, GREATEST_POWER = 67 << 23, 187 << 23  # The bits of 2**-60 and 2**60, between which a state is scaled.
INVERSE_POWER = 260 << 23  # Less the bits of a power of two, it gives those of 64 divided by that power.

# A row's shortlist by default: this many times its top-k, within these limits.
CANDIDATES_PER_K, FEWEST_CANDIDATES, MOST_CANDIDATES = 5, 64, 512
