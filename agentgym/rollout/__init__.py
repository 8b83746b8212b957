"""The async collector, and the samplers that decide which episodes it plays."""
