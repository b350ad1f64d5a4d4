# A fifth of SmolLM2-135M removed from attention and MLPs, then recovered by distillation.
version: 1
model: HuggingFaceTB/SmolLM2-135M
edits:
  - {type: low_rank, targets: all, remove_total: 0.2}
recover: {steps: 64}
