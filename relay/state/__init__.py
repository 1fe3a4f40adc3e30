"""What the node knows: flags and their views, their age, its clients, its fleet. No I/O."""
