"""Attribution: which words or audio intervals selected an object, and whether motion mattered."""
