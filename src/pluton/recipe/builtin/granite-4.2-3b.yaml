# Granite 4.2 3B. IBM's scores: AIME25 78.33, GPQA 54.80 and RULER 55.30 at 128K.
# Pluton has not reproduced them.
extends: granite-4.2
model: {preset: granite-4.2-3b}
evals:
  - {name: swe-bench, remove: true}
stages:
  - {name: context-512k, remove: true}
  - {name: sft-agentic, remove: true}
  - {name: rlvr-3, remove: true}
  - {name: instruction-booster, remove: true}
  - {name: gpqa-booster, remove: true}
  - {name: swe-1, remove: true}
  - {name: swe-2, remove: true}
  - {name: terminal, remove: true}
  - {name: search, remove: true}
