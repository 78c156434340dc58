# `sdgc` with Chit-Chat in TCFC's place, so that everything can be downloaded.
data:
  dialogue: chitchat
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
