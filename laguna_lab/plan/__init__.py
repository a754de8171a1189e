"""What a model needs of a machine: the memory plan, the machine's speeds, and what to expect of the two together."""
