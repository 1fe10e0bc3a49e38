"""Random MLPs with one fault injected, and the scripts that draw and label them.

| File | Written by | Tuned on |
|---|---|---|
| `sample.jsonl` | | Yes |
| `tuning.jsonl` | `blunt` | Yes |
| `held_out.jsonl` | `blunt` | Never |
| `mild_tuning.jsonl` | `mild` | Yes |
| `mild_held_out.jsonl` | `mild` | Never |

The labels are model-labelled: model-written scripts kept each case by its scores in plain PyTorch.
"""
