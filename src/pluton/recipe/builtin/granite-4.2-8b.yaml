# Granite 4.2 8B. IBM's scores: AIME25 86.67, GPQA 64.14, SWE-bench Verified 47.67 and RULER 71.41
# at 128K. Pluton has not reproduced them.
extends: granite-4.2
model: {preset: granite-4.2-8b}
slots:
  sft_context: {default: 4}  # ours: IBM had 2 or 4, and does not say at which size
stages:
  - {name: sft-agentic, remove: true}
  - {name: rlvr-3, remove: true}
