"""LoRA adapters: settings, the adapted decoder and PEFT files."""
