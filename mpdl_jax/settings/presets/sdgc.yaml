# The paper's Shakespeare experiment.
data:
  dialogue: tcfc
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
