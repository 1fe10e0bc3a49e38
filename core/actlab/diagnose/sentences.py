"""Every sentence of a finding, by the keys of a `Cause`. `wording` has the fields' formats."""

from typing import NamedTuple

from actlab.diagnose.direct_sentences import DIRECT
from actlab.diagnose.findings import Chart


class What(NamedTuple):
    """What was seen: its kind of finding, the chart that shows it, the state now, and when."""

    kind: str
    chart: Chart
    text: str
    when: str = ""


class Why(NamedTuple):
    """Why it happened, and what usually helps."""

    text: str
    advice: str = ""
    if_pretrained: str = ""  # in place of advice that would wipe trained weights
    harmless: bool = False  # it makes the finding a note


_DEAD = "{worst:Layers are} {shares:range} {state}; in the whole network, {total:.0%} of units are."
_SATURATED = "{worst:Layers are} {shares:range} saturated: those outputs pass next to no gradient."
_TARGETS = ", but the targets run from {under:fig} to {over:fig}."
_ONE_MAP = ", so the whole network is one linear map."
_GUESS = "where guessing gives {guess:fig}."
_FORWARD = " on its way forward: from {first:fig} in layer {layers[0]} to {last:fig} in {top:top}."
_UNSCALED = "The data is not scaled: {}."

WHAT = {
    "no_slope": What(
        "no_gradient", "gradient",
        "The activation of {layers:layers} ({activation}) has no slope anywhere.",
    ),
    "flat_loss": What("no_gradient", "gradient", "The loss sends no gradient back at all."),
    "output_stuck": What(
        "saturation", "loss",
        "The outputs reach {peak:fig}, where the loss is flat, so no gradient comes back.",
    ),
    "copies": What(
        "symmetric_units", "units",
        "The units of {layers:layers} are copies of each other: layer {layers[0]} has {units} and "
        "works as one.",
    ),
    "were_copies": What(
        "symmetric_units", "units", "The units of {layers:layers} started as copies of each other."
    ),
    "output_off": What(
        "output_activation", "loss",
        "The output's own activation is off on every row, so it passes no gradient" + _TARGETS,
    ),
    "output_one": What(
        "output_activation", "loss",
        "The output is always 1, as a softmax over a single unit is" + _TARGETS,
    ),
    "output_bounded": What(
        "output_activation", "loss",
        "The output's activation does not let it leave the range {low:g} to {high:g}" + _TARGETS,
    ),
    "output_positive": What(
        "output_activation", "loss", "The output's activation does not let it go below 0" + _TARGETS
    ),
    "squashed_twice": What(
        "output_activation", "loss",
        "The output is squashed twice: once by the network, and again by the loss's own softmax "
        "or sigmoid.",
    ),
    "rectified_logits": What(
        "output_activation", "loss", "The logits go through a ReLU before the loss."
    ),
    "large_inputs": What(
        "unscaled_data", "signal", _UNSCALED.format("one input is typically {inputs:fig} in size")
    ),
    "small_inputs": What(
        "unscaled_data", "signal", _UNSCALED.format("no input is typically above {inputs:fig}")
    ),
    "large_targets": What(
        "unscaled_data", "signal", _UNSCALED.format("targets are about {targets:fig} in size")
    ),
    "unscaled_both": What(
        "unscaled_data", "signal",
        _UNSCALED.format("inputs are about {inputs:fig} in size, and targets {targets:fig}"),
    ),
    "born_saturated": What("saturation", "saturation", _SATURATED, "It was so from the start."),
    "saturated": What("saturation", "saturation", _SATURATED, "It happened {during:steps}."),
    "lie_saturated": What("saturation", "saturation", _SATURATED),
    "attention": What(
        "saturation", "attention",
        "Attention is saturated in {layers:layers}: {heads:heads} of {layers[0]} put nearly all "
        "weight on one key. Its entropy is {entropy:fig} of the most, and logits reach "
        "{logit:fig}.",
    ),
    "not_finite": What("exploding_gradients", "signal", "It gives NaN or infinity{layers:first}."),
    "signal_grows": What("exploding_gradients", "signal", "The signal grows" + _FORWARD),
    "signal_fades": What("vanishing_gradients", "signal", "The signal fades" + _FORWARD),
    "lie_dead": What("dying_units", "dead", _DEAD),
    "plasticity": What(
        "lost_plasticity", "units",
        "It is losing plasticity: in layer {layers[0]}, dormant units have risen from "
        "{dormant[0]:.0%} to {dormant[1]:.0%}, and the rank has fallen from {rank[0]:fig} to "
        "{rank[1]:fig}.",
    ),
    "diverged": What(
        "exploding_gradients", "gradient",
        "Training diverged: by step {end:,} its numbers were no longer finite.",
    ),
    "overflow": What(
        "exploding_gradients", "inputs",
        "The activation of layer {layers[0]}, {activation}, overflowed or left its domain at step "
        "{step:,}.",
    ),
    "loss_blew_up": What(
        "exploding_gradients", "loss", "The loss is {now:fig}, " + _GUESS, "{peak:worst}"
    ),
    "weights_blew_up": What(
        "exploding_gradients", "gradient",
        "The weights blew up to {growth:fig} times their starting size.",
    ),
    "started_high": What("exploding_gradients", "loss", "The loss is {now:fig}, " + _GUESS),
    "loss_jumped": What(
        "exploding_gradients", "loss",
        "The loss has jumped to {now:fig}, from {best:fig} at its best.",
    ),
    "killed": What(
        "dying_units", "dead", _DEAD, "Layer {layers[0]} lost most of them {during:steps}."
    ),
    "found_dead": What("dying_units", "dead", _DEAD, "They were lost before they were first seen."),
    "born_dead": What(
        "dying_units", "dead", _DEAD,
        "Layer {layers[0]} was born dead: {born:.0%} of its units were off {when}.",
    ),
    "silent": What(
        "dying_units", "inputs", "{worst:Layers are} off for {shares:range} of all outputs."
    ),
    "fades": What(
        "vanishing_gradients", "gradient",
        "The gradient fades on its way back: layer {layers[0]} gets {gets:fig}, where {top:top} "
        "gets {top_gets:fig}.",
    ),
    "faded": What(
        "vanishing_gradients", "gradient",
        "The gradient faded on its way back at the start: layer {layers[0]} got {gets:fig}, where "
        "{top:top} got {top_gets:fig}.",
    ),
    "straight": What("no_nonlinearity", "inputs", "Every activation is a straight line" + _ONE_MAP),
    "stays_straight": What(
        "no_nonlinearity", "inputs",
        "Every layer stays on a straight part of its activation" + _ONE_MAP,
    ),
    "slow": What("slow_learning", "updates", "{figures}"),
    "collapse": What(
        "collapse", "signal",
        "Different inputs give one output: the mean cosine between outputs is {cosine:.4f}.",
        "It has been so since step {step:,}.",
    ),
    "blind": What("collapse", "signal", "The output is the same for every row{layers:first}."),
    "decayed": What(
        "over_regularised", "updates",
        "The weights have shrunk to {left:.0%} of their starting size.",
    ),
    "dropout": What(
        "over_regularised", "loss",
        "Dropout silences {dropout:.0%} of a layer's outputs in each step.",
    ),
    "overfit_accuracy": What(
        "overfitting", "loss",
        "Accuracy is {train:.0%} on training rows, but {held:.0%} on held-out ones, where "
        "guessing gives {chance:.0%}.", "Its best there was {best:.0%}, at step {step:,}.",
    ),
    "overfit_r2": What(
        "overfitting", "loss",
        "R² is {train:z.2f} on training rows, but {held:z.2f} on held-out ones, where guessing "
        "gives 0.", "Its best there was {best:z.2f}, at step {step:,}.",
    ),
    "overfit_loss": What(
        "overfitting", "loss",
        "The loss is {train:fig} on training rows, but {held:fig} on held-out ones, where guessing "
        "gives {chance:fig}.", "Its best there was {best:fig}, at step {step:,}.",
    ),
    "rate_gone": What(
        "broken_loop", "updates", "The learning rate has fallen from {most:fig} to {rate:fig}.",
        "It has been next to nothing since step {step:,} or before.",
    ),
    "not_zero_centred": What(
        "not_zero_centred", "signal",
        "The outputs of {layers:layers} are not centred on zero: their mean, up to {mean:fig}, "
        "exceeds their standard deviation.",
    ),
    "dense": What(
        "dense", "sparsity", "Next to no output is zero, so every unit takes part in every answer."
    ),
    "unbounded": What(
        "unbounded", "signal",
        "The outputs of {layers:layers} reach {largest:fig}: the activation has no ceiling.",
    ),
}  # fmt: skip

_LOWER = "Lower the learning rate, by ten times to begin with."
_RANDOM = "Draw the starting weights at random, as He and Xavier initialisation do."
_BEND = "Use an activation that bends, such as ReLU or tanh, with zero biases and usual weights."
_AS_TRAINED = "Keep the trained weights, and prepare the inputs as they were for that training."
_USUAL = "Use He initialisation for rectifiers and Xavier for tanh, at scale 1."
_ADAPTIVE = "Keep the trained weights. Use Adam, which makes up for small gradients."
_NEW_LAYERS = "Draw any new layer's weights at random, and keep the trained ones."
_LOGITS = "Give the loss the raw logits."

WHY = {
    "no_slope": Why(
        "No gradient passes it, so only what comes after layer {last} can learn.",
        "Use an activation with a slope, such as ReLU or tanh.",
    ),
    "equal_weights": Why(
        "They started with equal weights, and so get equal updates.", _RANDOM, _NEW_LAYERS
    ),
    "parted_by_noise": Why("Only noise has parted them, which is slow.", _RANDOM, _NEW_LAYERS),
    "flat_loss": Why(
        "Something after the last layer has no slope.",
        "Look for sign(), round(), a threshold or a clamp between the output and the loss.",
    ),
    "output_stuck": Why(
        "A sigmoid, softmax or clamp there is saturated.",
        "Use one of PyTorch's losses on the raw logits, and lower the learning rate.",
    ),
    "blind": Why(
        "The inputs differ, so something on the way erases them.",
        "Look for a norm or a softmax over a single value, or a product with zero.",
    ),
    "went_blind": Why(
        "It varied at first. Steps that are too large do that to a residual network.",
        "Lower the learning rate, and add a warm-up.",
    ),
    "output_range": Why(
        "", "Leave the output linear for numbers; use a sigmoid for a single probability."
    ),
    "squashed_twice": Why("It can never be confident, and it learns less well.", _LOGITS),
    "rectified_logits": Why("A class whose logit is below zero gets no gradient.", _LOGITS),
    "unscaled": Why(
        "Starting weights and learning rates are made for about 1.",
        "Standardise inputs and numeric targets to mean 0 and deviation 1.", _AS_TRAINED,
    ),
    "large_weights": Why(
        "The weights or the inputs are too large.",
        "Use Xavier initialisation at scale 1, and standardise the inputs.", _AS_TRAINED,
    ),
    "large_logits": Why(
        "It was so from the start, and next to no gradient passes such a softmax.",
        "Divide the logits by the root of the head's size, and start the embeddings and the "
        "projections smaller.", "Check that the logits are scaled as they were in training.",
    ),
    "logits_grew": Why(
        "The logits grew that large in training.",
        "Lower the learning rate, add a warm-up, or normalise queries and keys.",
    ),
    "not_finite": Why("", "Look for NaN in the inputs or weights, or for an overflow in 16 bits."),
    "as_trained": Why(
        "That is on these rows; other data may use them.",
        "Check that the inputs are prepared as they were in training. Before more training, "
        "actlab.revive recycles dead units.",
    ),
    "plasticity": Why(
        "The loss has got no better meanwhile, and each new task will be learnt less well.",
        "Call actlab.revive between tasks, or add weight decay or layer normalisation.",
    ),
    "large_bias": Why(
        "Their pre-activations start at {mean:fig} on average, as from a large bias.",
        "Start the biases at zero.", _AS_TRAINED,
    ),
    "negative_bias": Why(
        "Their pre-activations start at {mean:fig} on average, as from a negative bias.",
        "Start the biases at zero, or just above.", _AS_TRAINED,
    ),
    "narrow": Why(
        "In a layer of width {units}, that often happens by chance.",
        "Widen the layers, or use an activation with no off side.", _AS_TRAINED,
    ),
    "never_chosen": Why(
        "They never pass the threshold, or are never among the largest.",
        "Raise their biases, lower the threshold, or revive them.", _AS_TRAINED,
    ),
    "zero_factor": Why(
        "Their gates are not shut: what comes from {weight} is zero.",
        "Give those rows of it random weights.", _AS_TRAINED,
    ),
    "rows_alike": Why(
        "The rows look so alike at this depth that a unit is off for all of them or for none.",
        "Use He initialisation, batch normalisation, or fewer layers.", _AS_TRAINED,
    ),
    "one_sided": Why(
        "Its inputs vary so little about their mean that a unit is off for all rows or for none.",
        "Centre the inputs, or add batch normalisation.", _AS_TRAINED,
    ),
    "large_step": Why(
        "The steps are too large: one changed a layer's weights by {update:.0%}.", _LOWER
    ),
    "loss_spike": Why(
        "The steps are too large: one changed a layer's weights by {update:.0%}, and the loss "
        "jumped to {peak:fig}, " + _GUESS, _LOWER,
    ),
    "weights_grew": Why("The steps are large: the weights have grown {growth:fig}-fold.", _LOWER),
    "drift": Why(
        "No one large step was seen; the units drifted there.",
        "Try a lower learning rate, or normalisation.",
    ),
    "high_initial_loss": Why(
        "The signal was too large before any training{layers:first}: the loss started at "
        "{start:fig}.",
        "Scale the inputs and the starting weights down, or add normalisation.", _AS_TRAINED,
    ),
    "took_off": Why(
        "The steps are too large: it took off at step {step:,}{layers:first}.",
        "Lower the learning rate, or clip the gradient.",
    ),
    "sudden": Why(
        "No blow-up was seen before it, so the cause is not known.",
        "Look for NaN in the data, and for a log, root or division that can meet zero.",
    ),
    "overflow": Why(
        "Its inputs were still finite.",
        "Write the formula so that it is defined, and grows no faster than x, for every x.",
    ),
    "flat_units": Why("It was sound at the start, and is lost in flat units."),
    "gentle_slope": Why(
        "The activation's slope is at most {slope:.2g}, and layers multiply.",
        "Use ReLU or tanh in hidden layers, or add normalisation or skip connections.", _ADAPTIVE,
    ),
    "small_weights": Why(
        "The weights are too small for this depth, so each layer shrinks the signal.",
        _USUAL, _ADAPTIVE,
    ),
    "small_weights_shallow": Why("The weights are too small to pass it on.", _USUAL, _ADAPTIVE),
    "needs_a_bend": Why(
        "The data needs more: a linear fit removes {linear:.0%} of the loss, and guessing from "
        "similar rows removes {neighbours:.0%}.", _BEND, "Add an activation such as ReLU.",
    ),
    "linear_suits": Why("A linear fit suits this data, so that does no harm.", harmless=True),
    "linear_at_best": Why(
        "It can do no better than a linear fit, however deep it is.",
        _BEND, "Add an activation such as ReLU.",
    ),
    "small_steps": Why(
        "The layers are sound, but the steps are too small or too few: the weights have moved by "
        "under {moved}%.",
        "Raise the learning rate or train for longer, and check warm-up and clipping.",
    ),
    "unsettled": Why(
        "The layers are sound, but the steps are too large to settle.", "Lower the learning rate."
    ),
    "went_back": Why(
        "The layers are sound, but the loss has risen from {best:fig}.",
        "Lower the learning rate, and check that the data is prepared as it should be.",
    ),
    "few_steps": Why(
        "The layers are sound, but {step:,} steps are too few: the loss is still falling.",
        "Train for longer, or raise the learning rate.",
    ),
    "stalled": Why(
        "The layers are sound, but the loss has stalled.",
        "Try a higher rate or a wider network, and check the labels.",
    ),
    "rare_class": Why(
        "The layers are sound, but it does no better than always naming the commonest class.",
        "Weight the classes in the loss, raise the learning rate, or train for longer.",
    ),
    "collapse": Why(
        "The loss can be lowered without telling inputs apart.",
        "Add what keeps outputs apart: negatives, a stop-gradient, or a term for their variance. "
        "Weaken any term that pulls them together.",
    ),
    "weight_decay": Why(
        "A weight decay of {decay:g} pulls harder than the data.",
        "Lower the weight decay, by a hundred times to begin with.",
    ),
    "penalty": Why(
        "Another term of the loss, such as a penalty on the weights, pulls harder than the data.",
        "Lower that term's weight.",
    ),
    "dropout": Why(
        "That is more noise than this network can learn through.",
        "Lower it to 0.1 or 0.2. In PyTorch, p is the share that is dropped, not the share kept.",
    ),
    "overfit": Why(
        "It is learning its training rows by heart.",
        "Stop earlier, add weight decay or dropout, or use more data or a smaller network.",
    ),
    "rate_gone": Why(
        "Since then the weights have stood still.",
        "Check the schedule: one that counts epochs must not be stepped after every batch.",
    ),
    "not_zero_centred": Why(
        "A unit after them has to move all its weights the same way at once, which slows descent.",
        "Tanh, ELU and normalisation keep outputs nearer to zero.", harmless=True,
    ),
    "dense": Why("", "For sparse outputs, use ReLU, which zeroes about half.", harmless=True),
    "unbounded": Why(
        "", "Normalisation, weight decay or ReLU6 keeps them small, as 16-bit numbers need.",
        harmless=True,
    ),
}  # fmt: skip

for _name, (_kind, _seen, _effect, _advice) in DIRECT.items():
    WHAT[_name], WHY[_name] = What(_kind, "loss", _seen), Why(_effect, _advice)
