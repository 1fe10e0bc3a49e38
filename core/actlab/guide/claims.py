"""The Guide's text: textbook claims, and advice on which activation to use.

Each claim names the function that tests it, which is imported only to be run: whether a claim
holds is written nowhere.
"""

from dataclasses import dataclass
from pkgutil import resolve_name

from actlab.guide.results import ClaimResult


@dataclass(frozen=True)
class Claim:
    """Something that textbooks say, with the experiment that tests it."""

    says: str
    because: str
    experiment: str  # module:function

    def run(self) -> ClaimResult:
        """Run the experiment. This imports torch, so it belongs in the worker."""
        return resolve_name(self.experiment)()


CHAPTERS = {
    "Why a curve at all?": {
        "linear": Claim(
            "Without a bend, any depth is one linear map.",
            "A weighted sum of weighted sums is just another weighted sum.",
            "actlab.guide.basics:one_linear_map",
        ),
        "step": Claim(
            "The step function passes no gradient.",
            "Learning follows slopes, and a step is level on both sides.",
            "actlab.guide.basics:step_gradient",
        ),
        "probability": Claim(
            "As an output, sigmoid gives a probability. Step gives only a side.",
            "Both say yes or no, but only sigmoid can say how sure it is.",
            "actlab.guide.basics:probability",
        ),
    },
    "Sigmoid and tanh": {
        "one_sign": Claim(
            "Sigmoid is not zero-centred, so a unit's weight gradients share a sign.",
            "Its outputs are all positive, so one example pushes all of the next unit's weights "
            "the same way.",
            "actlab.guide.squashing:one_sign",
        ),
        "tanh_faster": Claim(
            "Tanh converges faster than sigmoid.",
            "It is centred on zero, and four times as steep.",
            "actlab.guide.squashing:tanh_faster",
        ),
        "saturation": Claim(
            "Sigmoid and tanh saturate.",
            "Large pre-activations land on their level tails, where a change makes no difference.",
            "actlab.guide.squashing:saturation",
        ),
        "vanishing": Claim(
            "Their gradients vanish with depth.",
            "On the way back, every layer multiplies the gradient by a slope of less than 1.",
            "actlab.guide.gradients:vanishing",
        ),
    },
    "Why ReLU took over": {
        "sparse": Claim(
            "ReLU is about half sparse. Sigmoid and tanh never are.",
            "About half of all pre-activations are negative, and ReLU makes those exactly zero.",
            "actlab.guide.strengths:sparse",
        ),
        "cheap": Claim(
            "ReLU is cheap.",
            "It needs one comparison, where the others need an exponential.",
            "actlab.guide.strengths:cheap",
        ),
        "keeps_gradient": Claim(
            "ReLU keeps its gradient.",
            "Wherever a unit is on, its slope is exactly 1.",
            "actlab.guide.gradients:kept",
        ),
        "generalises": Claim(
            "ReLU generalises well.",
            "On rows that it has never seen, it is said to match or beat the older curves.",
            "actlab.guide.strengths:generalises",
        ),
        "pruning": Claim(
            "Dead units can be pruned without changing the output.",
            "A unit that always says zero adds nothing to the next layer.",
            "actlab.guide.strengths:pruning",
        ),
    },
    "What ReLU costs": {
        "unbounded": Claim(
            "ReLU is unbounded.",
            "It has no ceiling, so one wild input is passed on at full size.",
            "actlab.guide.flaws:unbounded",
        ),
        "discards": Claim(
            "ReLU discards negative values.",
            "A sum of −0.1 and a sum of −100 both come out as 0.",
            "actlab.guide.flaws:discards",
        ),
        "kink": Claim(
            "ReLU has a kink.",
            "At zero it has no single slope, and all that it draws is made of straight pieces.",
            "actlab.guide.flaws:kink",
        ),
    },
    "How ReLU dies, and what helps": {
        "bad_start": Claim(
            "ReLU dies from a bad initialisation.",
            "A unit that starts out negative on every row never gets a gradient.",
            "actlab.guide.dying:bad_start",
        ),
        "unscaled": Claim(
            "ReLU dies from unscaled data.",
            "Inputs in the hundreds make huge gradients, which throw units onto the flat side.",
            "actlab.guide.dying:unscaled",
        ),
        "large_steps": Claim(
            "ReLU dies from large steps.",
            "One step too far leaves a unit negative on every row, with no slope to bring it back.",
            "actlab.guide.dying:large_steps",
        ),
        "rescue": Claim(
            "Leaky ReLU and Swish help where ReLU dies.",
            "Both keep some slope below zero, so a unit has a way back.",
            "actlab.guide.dying:rescue",
        ),
    },
}
# The same claims, without their chapters.
CLAIMS = {name: claim for chapter in CHAPTERS.values() for name, claim in chapter.items()}


# Each row is the situation, the choice, and why.
HIDDEN_ADVICE = (
    (
        "To begin with",
        "ReLU, with He weights",
        "Cheap, and it keeps its gradient. Standardise the inputs.",
    ),
    (
        "If units die",
        "Remove the cause first",
        "Lower the learning rate, scale the data, start biases at 0. Then try Leaky ReLU or Swish.",
    ),
    (
        "For transformers, or a smooth fit",
        "GELU or Swish",
        "ReLU's shape without the kink, for a little more arithmetic.",
    ),
    (
        "For values that must stay bounded",
        "Tanh, with Xavier weights",
        "Centred on zero. Keep sigmoid for gates. Never train through a step.",
    ),
)
OUTPUT_ADVICE = (
    (
        "For one class out of several",
        "Softmax, with cross-entropy",
        "PyTorch's CrossEntropyLoss applies softmax itself, so hand it the raw scores.",
    ),
    (
        "For yes or no, or several labels at once",
        "Sigmoid, with binary cross-entropy",
        "One probability for each label. BCEWithLogitsLoss applies the sigmoid itself.",
    ),
    (
        "For any number",
        "Linear, with squared error",
        "A bounded output cannot reach targets outside its range.",
    ),
    (
        "For a number that must be positive",
        "Softplus",
        "Unlike ReLU, it still has a slope when the sum is negative.",
    ),
)
