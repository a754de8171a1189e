"""The operations of a forward pass: matrix products, attention, routing, experts and the small steps between."""
