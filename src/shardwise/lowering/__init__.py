"""From a placed graph to one program per device."""
