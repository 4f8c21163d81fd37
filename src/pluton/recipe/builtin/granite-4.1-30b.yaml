# Granite 4.1 30B. IBM's scores: RULER of the base model 85.2 at 32K and 76.7 at 128K; GSM8K 94.2,
# IFEval 89.7 and BFCL v3 73.7. Pluton has not reproduced them.
extends: granite-4.1
model: {preset: granite-4.1-30b}
slots:
  rope_theta: {default: 5e7}
