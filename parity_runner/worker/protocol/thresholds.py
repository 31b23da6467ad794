"""Every number that a verdict depends on, with its reason. The judge and the workers both read it.

A *unit* here is the unit round-off of the precision asked for. *Narrow* means narrower than float32.
"""

# The screen, in units

NARROW_RMS = 1.5  # narrow kernels accumulate in float32, and round the result once or twice
NARROW_PEAK = 3.0  # the worst element may get both roundings at their largest
WIDE_RMS = 32.0  # ordinary float32 kernels stay below this on ordinary data
WIDE_BIAS = 16.0  # roundings go both ways, so less of the error lies along the truth
WIDE_PEAK_OVER_RMS = 5.0  # the worst of millions of normal draws
WALK = 0.7  # a sum's roundings add up as a random walk: this times the root of its length
LONGEST_WALK = 96.0  # kernels add in blocks, so a longer sum has to be explained by experiment

# Rounding, as the call's conditioning magnifies it

MARGIN = 2.5  # over the noise: our sample of it is one draw, and the candidate's error is another
NOISE_SAMPLES = 3  # before a conviction that a larger draw could overturn
SAMPLES_OF_ONE = 16  # for a single number whose terms cancel: three all fall short one time in twenty
BEYOND_CHANCE = 30.0  # times the limit: no further draw would reach an error this large
MANY = 16  # elements: fewer may share a trait, or miss the noise, by chance
ROUNDED_CONSTANTS = 1.5  # times the noise: a rounded constant, such as a temperature, errs alike everywhere
SHARED_FACTOR = 8.0  # units: the most that rounded constants put on all elements as one factor
ALL_BIAS = 0.9  # of the error: when this much lies along the truth, it is one factor
SPREAD_NOISE = 0.25  # noise with less than this share of bias is spread over many elements

# The order of a sum

SHORT_NARROW_SUM = 8.0  # times the noise: a few additions in the tensor's own dtype, as scatter kernels make
TRANSFORMED = 256.0  # units of the accumulator. NNPACK's convolutions measure 20, and TF32 about 3,500.
TRANSFORMED_PEAK = 8.0  # times that, in the worst element
ONE_WAY = 4.0  # times the deviation squared, in units: n like terms deviate by root(n) / 4, and drift n / 4
OTHER_WORST = 3.0  # times our worst element: another algorithm has its worst errors elsewhere
HEAVY_TAIL = 64.0  # units in the worst of a million elements, where a typical one has 1
STAGNATION = 1 / 8  # of the textbook bound, which has every rounding go the same way
STALLED_RMS = 0.25  # a narrow sum that is off by more has lost its leading digit
MOST_CONCENTRATED = 8.0  # lost terms touch most elements, so their worst exceeds their rms by no more

# Parts of a tensor, and single elements

PART_SCREEN = 2.0  # times the screen for the whole: among thousands of parts, some are small by chance
PART_DEVIATIONS = 6.0  # one rounding may reach a whole row, so a part's error can be a single normal draw
PART_NUDGES = 5  # such a draw looks unchanged one time in six, and several parts of a tensor are tried

# Flipped decisions

FLIP_SAMPLES = 4  # each holds other flips, and one may do far more harm than the rest
FLIP_MARGIN = 5.0  # over the worst of those samples
HOLDS_FLIPS = 4.0  # times the noise of the same jitter: a sample below that flipped nothing
MORE_THAN_FLIPS = 0.1  # flips move a whole program's gradients by percents, and no more
A_WHOLE_GRADIENT = 0.1  # an element that lost or gained its whole gradient is off by more
MAY_BE_MISSED = 0.25  # of the integers that differ: a few jitters miss the far end of an element's range
FEW_FLIPS = 0.05  # of the elements: float32 flips no more integers than that
MORE_FLIPS = 5  # times as many integers as one jitter of the whole step flips

# What the trials show

KEPT = 1 / 16  # of the error: with less than this left, a trial or an experiment has removed it
MOST = 1 / 2  # of an error: a cause that makes this much of it, or takes this much away, is the main one
KEPT_ALONE = 1 / 4  # on the very same data, where most of it should come again
SAME_AT_LEAST, SAME_AT_MOST = 0.6, 1.6  # of an error that comes again, with honest noise on top of it
LASTS = 0.85  # of an error after a nudge: a fault lasts entirely, and a narrow sum's loss only in part
NUDGES = 3  # an error in one element looks unchanged by chance about one time in six
FEW_IN_ERROR = 100  # elements: in more that round apart, one nudge is enough
MOSTLY_BIAS = 0.7  # of the error: enough to take its bias for a wrong factor
SAME_FACTOR = 1.25  # two wrong factors that differ by less than this ratio are one
ORDINARY = 1.5  # times the limit for rounding, which was measured on other data than a trial's
EVERYWHERE = 2.0  # an error whose worst element is within this of its rms is in all elements
SIGNIFICANT = 4.0**2  # standard deviations, squared, for an error in the same spots to be no chance
SPOT_TRIALS = 4  # at most: on some data the spots' errors are too small to tell
STANDS_OUT = 0.6  # of the limit for rounding, which is 1.5 times the noise
EXACT_COUNT = 2.0**-6  # Winograd's transforms round even integers, by about 3e-4

# Lost digits

ALWAYS_CUT = 0.98  # a constant that was rounded down also pulls results toward zero, but at most 9 in 10
CAST_MARGIN = 8.0  # over the noise in the cast's dtype: it may also narrow the sums behind it
OF_ROUNDINGS = 1 / 8  # of an error: a narrow kernel's first roundings, which alone can be repeated, make more
FEWEST_DIGITS = 2.0**-4  # the unit round-off of the coarsest format in use, float8
FAST_TANH = 2.0**-16  # twice the largest error of an H100's instruction
CLEARLY_COARSER = 4.0  # units: honest results end in one zero bit by chance, but hardly in two
ILL_CONDITIONED = 8.0  # units of noise: above this, the formula itself magnifies rounding

# Two implementations, in float64

SAME_FORMULA = 2.0**-36  # far above float64's round-off in a deep net, and far below float32's
GROSS = 0.01  # tensors that mean different things differ by more
UNDONE = 100.0  # times the results' difference: a gross difference that is larger still does not reach them
SPOILT = 4.0  # times a tensor's free error: anchoring at real faults only ever takes error away

# Updates

SWALLOWED = 0.5  # of the elements that should move: a narrow dtype that holds more still is hardly training

# How much was seen

BLIND = 0.25  # a tensor in which a fault of this size would pass has not really been checked
HAS_TRUE_VALUES = 1e-4  # of a tensor's size: what is left of a true zero in float64 is far smaller
MATTERS = 1e-3  # of the outputs: a tensor that moves them less is too faint to matter
SUDDEN = 10.0  # times all earlier errors. A deep net's grow far more slowly than that from layer to layer.
ENOUGH_SEEN = 0.5  # of a pass's tensors
MOSTLY_NAN = 0.5  # of the outputs or the gradients
STEADY = 0.25  # finite differences at two steps that differ by less than this share show one error

# The rest are applied outside the judge's tables, mostly in a worker, which has the tensors.

# Weights as they were built

CLOSE_WEIGHTS = 0.1  # relative distance. Independent draws are 1.4 apart.
LAST_DIGITS = 16 * 2.0**-24  # by which two releases' samplers may part, from the same seed
NEARLY_ALL = 0.9  # of the weights: with so many unrelated, they are two checkpoints
FEWEST_TO_TELL = 8  # values. Fewer may be close by chance.
SAMPLED_OF_WEIGHT = 64  # values, roughly, from which the relation between two weights is judged
MOSTLY_EQUAL = 0.5  # of those values: the one weight is then an edited copy of the other
FEWEST_TO_CORRELATE, CORRELATED = 32, 0.7  # independent draws get there a few times in a million
TYPED_DIGITS = 3  # a number that a person wrote, such as a limit of 0.25, has no more
TINY_CONSTANT = 2.0**-10  # as a factor, it leaves less of a fault than a narrow dtype's round-off
BEYOND_QUANTIZATION = 0.5  # even two bits keep a weight nearer than this to its original
ROUNDED_FACTOR = 0.01  # a weight's factor is known no better, if a narrow dtype rounded it
# By the narrowest dtype of a run on ranks or of decoding: how far a tensor may be from its pieces, for the
# same meaning. The judge then weighs that error. In float64 there is no judge, and this much is let through
# for a constant in float32.
SAME_IN_PIECES = {"float64": 2e-6, "float32": 1e-3, "float16": 0.03, "bfloat16": 0.1}
EXACT_IN_PIECES = 1e-10
LITTLE_OF_IT = 0.1  # of an error in float64: a candidate with less does not have that fault
SAME_TABLE = 4.0  # units. A table of angles that is further off is for other positions.
SAME_CLIPPING = 1e-4  # in float64, where a clipping of the user's may have another epsilon, or a float32 norm
SEEN_ON_RANKS = 64.0  # units: a wrong formula of this size would show in the candidate's own run too
LEAST_SIZE = 1e-3  # of the largest result of its kind: a true zero is all error on its own scale
SMALL_BIAS = 1 / 16  # for a zero that is varied: its loss shows in bfloat16, and it switches no unit off
ROUND_PARTS = 256  # a lone number is taken for a constant if it is a multiple of one over this

# Measuring an error

DEFAULT_ABSOLUTE = 1e-2  # the limit of tolerance=absolute, unless `atol` is set
WIDE_FLIPPING = 32.0  # units of jitter: see `flipping_amplitude`
MASK_GAP = 1e3  # values this far above 1 and above all others stand apart, as a mask's do
FEWEST_TO_SHOW_CUTTING = 64  # values whose nearest neighbour lies away from zero
SPREAD_MANTISSAS = 0.08  # their mean distance from their median. Evenly spread ones give 0.125.
OTHER_DECISION = 0.25  # operands of a decision that differ by more are not the same op's
RUINED = 0.25  # an infinity that a later op hides, as in 1 / inf, leaves an error far above this
SAMPLED = 1021  # elements that stand for a tensor. It is prime, so that they follow no column.
HUGE = 1e30  # a larger value is a mask's fill, and would drown all others in a norm
FEWEST_IN_BULK, BULK_ONE_IN = 3, 100  # values below a gap in sizes: fewer are only outliers
CUT_BIAS, CUT_PEAK = 0.25, 4  # units. A result that was only cut lies on one side of the truth, within two.
TELLING_SHARE = 0.25  # of the values must tell cutting from rounding. Of evenly spread ones, half do.

# The experiments

JITTER_WIDTH = 0.74  # uniform jitter of this width has the variance of rounding to nearest, over a binade
GENTLE_JITTER = 2.0**-32  # far above float64's round-off, and too small to leave the linear range
GENTLE_IN_FLOAT32 = 2.0**-16  # the same, on a reference that computes in float32
NEAR_TIE_JITTER = 8.0  # times the jitter that flips decisions, so that a few samples flip all that can flip
NEAREST_FLIP = 2.0**-10  # of that jitter: enough to break an exact tie, and to flip nothing else
MOST_TRIED = 8  # modules, where each costs a whole step. Any others keep their verdict.
TIE_SAMPLES = 16  # jitters, to find the range of values that round-off lets an integer take
SAME_ERROR = 0.01  # relative: a sum of shares whose error is this near the recorded one is its only source
REDONE_TIMES, REDONE_UNITS = 4, 64  # of the recorded error, plus units: beyond, the call did not repeat
NO_ERROR = 1e-9  # float64 and a gentle jitter leave less than this of an exact result
TRUE_ZERO = 1 / 8  # of a tensor's size: a gentle jitter moves only the round-off around a zero this much
NUDGE = 2.0**-5  # relative: several steps even of bfloat16
RESCALING = 2.0**-1.5  # as far from a power of two as can be
RESCALINGS = (RESCALING, 2.0**-1.25, 2.0**-1.75)  # one for each turn of a trial
SHORT_SUM = 8  # terms: too few for their order to matter
EXACT_SUM = 1024  # this many random signs add up to less than 256, up to which bfloat16 counts exactly
MOST_SPOTS = 256  # worst elements that a trial follows. More would dilute a fault in a few.
NEAR_THE_WORST = 0.5  # of the worst element's error: a smaller one may be honest noise
SPOT_FACTOR = 0.5  # an element that is off by a larger share of itself is near zero, and shows no factor
WIDE_BLAME, NARROW_BLAME = 32.0, 2.0  # times an op's noise, to blame it. A float32 kernel's sums add more.

# The deviation of each element

ONE_ROUNDING = 0.43  # units: the deviation of rounding to nearest, over a binade
FEWEST_NOISE_DRAWS, MOST_NOISE_DRAWS = 4, 16  # from 16, one estimate in a thousand is half the truth
ELEMENT_DEVIATIONS, RARE_DEVIATIONS = 8.0, 20.0  # such estimates give a long tail, which many elements reach
MANY_ELEMENTS = 30_000  # above this, the second of those limits holds
MOST_PARTS = 8  # that are tried in one tensor
KERNEL_DRAWS = 4  # runs of one op, to find how its operands move its results
PLACE_ROUNDINGS = 3  # a place is a rounded ratio times an index, plus an offset
PLACE_REACH = 2.0  # units by which those roundings can move a point
APPROXIMATED = 4.0  # roundings, for a function such as exp or erf: libraries promise one or two last digits
FAST_EXPONENTIAL = 20.0  # roundings: fused attention approximates exp, and torch's CPU form by that many

# Random numbers

FEWEST_DRAWS, MOST_DRAWS = 64, 1 << 16  # values: fewer have no telling mean, and more only cost time
OTHER_DISTRIBUTION = 8.0  # standard errors between two draws' means or spreads
COARSE_DRAWS = 2.0**-7  # a draw in bfloat16 may be biased by a step of its grid
SAME_PROBABILITY = 1e-6  # it may have been through float32
STUCK_CALLS = 3  # with the same draw: a sparse mask may come twice by chance
FEWEST_STUCK = 16  # values: fewer may come again by chance
WIDE_SLOPE, NARROW_SLOPE = 0.01, 0.1  # a redrawn mask with a rate of p puts a gradient off by about p
SLOPE_STEPS = (1e-3, 3e-4, 1e-4, 3e-3, 1e-2, 3e-2)  # of each weight's size, the likeliest to suit first
SCATTER_SEEDS = 12  # two such samples of one distribution part less than once in a million
SCATTER_GAP, SCATTER_MARGIN = 0.01, 2.5  # of the samples' size, and over the round-off without dropout

# Two runs of one side

UPSET_UNITS = 64  # observing may pick another kernel, which changes only the last digits
UPSET_AT_MOST = 0.05  # in a narrow dtype, that many units would hide any change
RECOMPUTED, RECOMPUTED_UNITS = 1e-3, 4  # adding in another order changes less
SPLIT, SPLIT_UNITS = 1e-4, 8  # a wrong split of the batch is off by far more
OVERWRITE_RUNS = 3  # of each kind, to tell a gradient that varies anyway from one that a second call spoils
BEYOND_SPREAD = 10  # times the distance between lone runs, for a second call to count
BEYOND_ROUNDING = 4  # units, since runs that can vary may still happen to agree
WIDE_ATTRIBUTE, NARROW_ATTRIBUTE = 64.0, 4.0  # units by which one step may part the sides' attributes
FAR_MORE = 100  # times the moves that a pass should need. It is then taken for an endless loop.

# Finite differences

KINK_FREE_STEP = 1e-4  # up to here, hardly any element is lost to a kink
DERIVATIVE_MARGIN = 8.0  # over their noise
FLOAT32_TERM = 2e-6  # what a right formula may lose by keeping one of its terms in float32
# Relative to each element. The first suits float64, the second float64 among dense kinks, the third float32.
DERIVATIVE_STEPS = (1e-5, 1e-7, 2e-3, 4e-4, 1e-4, 2e-2, 1e-9, 1e-1)
LONGER_STEPS = (1e-5, 2e-3, 5e-2)  # of the tensor's offset, or of 1, where its elements vary by far less
# A function with more rounding noise than this computes in the next narrower dtype.
MOST_ROUNDING = {"float64": 2e-9, "float32": 2e-5, "float16": float("inf")}
# An allowance this small is as good as the dtype permits, so no further step is tried.
SHARP_ALLOWANCE = {"float64": 1e-5, "float32": 1e-3, "float16": 3e-2}
ADDITIVE_MASK = 9e3  # such masks are -1e4 or beyond
CLEAR_SLOPE = 5  # times their noise, for slopes to be more than chance
FLAT = 1e-5  # of the function's values: with less noise than this, a missing slope is a zero derivative
NOISY_BACKWARD = 100  # times the forward's rounding, for a backward pass to count as narrower than it
SHORTEST_STEP = 30  # times the backward's noise: a shorter step is lost in that precision
FEW_MOVED, MOST_MOVED = 0.5, 0.9  # of the outputs: a step that moves few is lost in their rounding
CLEARLY_BETTER = 5  # times less error at another step, for that step to overrule a disagreement
SHOWS_ROUNDING = 10  # a long step whose noise is within this factor of a short one's error explains it
MOST_USES = 16  # of one custom function that are checked: its formula is the same at every layer

# Draws for a port that permutes its units

SAME_UNITS = 1e-4  # relative: above the rounding of scaled float32 weights, and below any chance likeness

# An optimizer's update

WIDE_CHANGE, NARROW_CHANGE = 32.0, 3.0  # units of an element's change plus a typical one
FLIPPED_SIGN_MARGIN = 1.5  # a sign moves the result as far, whether jitter or round-off flips it
LIKE_THE_CHANGE = 0.25  # state that differs by less from the lost changes is what keeps them
FEWEST_WRITES = 2  # another kernel for the same formula may decay a weight in a step of its own
JITTER_PAIRS = 6  # one of them must reach each sensitive element among millions
WIDE_JITTER, NARROW_JITTER = 16.0, 3.0  # units, on an update's operands
CLIPPING_ROUNDINGS = 4  # each tensor's norm, their norm, the factor, and the product
NORM_MARGIN = 1.5  # over the error of the plainest norm
SAME_STATE = 1e-9  # relative, between two float64 steps from states that mean the same
ROUNDED_STATE = 0.05  # relative. State that is further off is other state.

# Watching a loop

SEARCHED_UPDATES = 10  # to wait for each optimizer, since a critic may train before its generator does
STEPS_KEPT, CALLS_KEPT = 3, 64  # what was computed longer ago is taken as given
LARGEST_STATE = 2**24  # elements. A larger tensor with no gradient is data, such as a replay buffer.
SAFE_SCALE = 256.0  # low enough for float16's gradients not to overflow, and high enough for most to survive
SCALE_BACKOFF = 16  # a step that overflowed is checked at a scale that is at least so many times lower
QUANTISED_SHARE = 0.5  # of its distinct values: optimizer state that keeps no more has been quantised
MOST_FORWARD_ONLY = 8  # calls of one module that `watch` checks. A rollout makes hundreds.

# Decompositions, such as `eigh`

DECOMPOSITION = 32.0  # units of a matrix's size, times the fourth root of its order, by which one may miss it
INNER_ROUNDING = 2.0  # roundings of a typical singular value, which such a kernel leaves in each element
NEARLY_ORTHONORMAL = 0.1  # from a defect up to this, four steps of Newton's method reach float64's round-off
INDEPENDENT = 2.0**-12  # of our eigenvectors' least singular value. One that is given twice leaves a unit.
TIED_PIVOT = 2.0**-16  # by which round-off may put an element of L above 1
LEAST_OF_CHOICE = 1e-3  # of what negating all vectors does to the worst element: one of them does no less

# Pairing by value. A distance is relative to the spread of the values.

ALIKE = 0.5  # unrelated tensors are 1.4 apart
BETTER_FIT = 2.0  # times nearer, for a freer or a partial view to be preferred
BELOW_CHANCE = 0.25  # of the distance at which rows find a neighbour by chance
COVERS = 0.9  # of a tensor's elements: with fewer, too much of it would run unanchored
WIDE_AGREEMENT, NARROW_AGREEMENT = 32.0, 4.0  # units: a pair that is nearer needs no further proof
SAME_DRIFT = 2.0  # times the distance of the pair before: round-off grows more slowly than that
SAME_DISTANCE = 1e-4  # relative: copies of one tensor are equally far from their partner
TELLING_CHANGE = 1.1  # by this factor, anchoring at one pair must change the next one's error to say anything
WITHOUT_EFFECT = 8.0  # times the limit for agreement: an error that large, which nothing feels, is no error
MAY_HIDE_A_BREAK = 0.03  # a tensor that is too wrong to pair leaves the next pair at least this far off
MOST_VETTING_PASSES, MOST_PAIRING_ROUNDS = 8, 6
MOST_RETRACED = 12  # arrays that a suspect layer is run on: so many of the most alike, and of the latest
SHORTEST_ROW = 8  # values: fewer have too few orders to tell rows apart
MOST_ROWS = 1 << 14  # of one array that are hashed. It is also cut into longer rows, which are fewer.
LONGEST_VECTOR = 1 << 18  # values: a bias or a scale, even one of all layers stacked, has no more
COMMON_HASH = 32  # arrays: a hash that more of them share says nothing
SHORTLIST = 8  # arrays that are compared with one tensor in full
FAINT_ROUNDING = 2.0**-16  # of a rounding: too little to change how any later value rounds
