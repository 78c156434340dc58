# The paper's formality experiment. Every training value is the default, which is SRJT's.
data:
  dialogue: tcfc
  transfer: gyafc
  style_text: tcfc
  test: tcfc
  styles: [informal, formal]
