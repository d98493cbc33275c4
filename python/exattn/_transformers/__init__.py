"""The parts of `exattn.transformers`."""
