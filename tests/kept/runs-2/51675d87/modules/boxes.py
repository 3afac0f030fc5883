SIZE = 3
class Box:
    def __init__(self, n): self.size = n
