"""Which activation to use. Each row is the situation, the choice, and why."""

HIDDEN = (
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
OUTPUT = (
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
