# Granite 4.2 30B. IBM's scores: AIME25 89.17, GPQA 66.41, SWE-bench Verified 57.00 and RULER 81.38
# at 128K. Pluton has not reproduced them.
extends: granite-4.2
model: {preset: granite-4.2-30b}
parallel: {tensor: 4}
slots:
  rope_theta: {default: 5e7}
  sft_context: {default: 4}  # ours: IBM had 2 or 4, and does not say at which size
stages:
  - {name: gpqa-booster, remove: true}
