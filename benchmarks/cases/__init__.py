"""Trainings whose right diagnosis is known. All the labels are model-labelled.

| Package | Holds | Measured by `benchmarks.accuracy` |
|---|---|---|
| `injected_faults` | Random MLPs with one setting spoilt | `diagnosis` |
| `reported_mistakes` | Mistakes from public reports, broken and fixed | `loops` |
| `sound_trainings` | Varied trainings that have no problem | `loops` |
| `sick_models` | Users' models with a fault to cure | `cures` |

Each package says which of its cases the rules were tuned on.
"""
