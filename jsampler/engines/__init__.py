"""Plug-ins that switch jsampler on in an engine, and what they share. Only a plug-in imports its engine."""
