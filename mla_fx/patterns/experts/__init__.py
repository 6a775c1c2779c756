"""What a routed product adds to a linear: the choice of weight, and the ops that join it."""
