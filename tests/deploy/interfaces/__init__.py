"""Lists what users may rely on, one fact a line. Each .txt here holds the facts that are promised.

No line depends on another, so an addition only ever adds lines.
"""
