# Granite 4.1 3B. IBM's scores: RULER of the base model 75.0 at 32K and 58.0 at 128K; GSM8K 86.9,
# IFEval 82.3 and BFCL v3 60.8. Pluton has not reproduced them.
extends: granite-4.1
model: {preset: granite-4.1-3b}
stages:
  - {name: context-512k, remove: true}
