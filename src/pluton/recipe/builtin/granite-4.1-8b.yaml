# Granite 4.1 8B. IBM's scores: RULER of the base model 83.6 at 32K and 73.0 at 128K; GSM8K 92.5,
# IFEval 87.1 and BFCL v3 68.3. Pluton has not reproduced them.
extends: granite-4.1
model: {preset: granite-4.1-8b}
