"""Update rules, the learning rate's schedule, and gradient clipping."""
