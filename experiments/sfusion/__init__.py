"""SFusion (Gao et al., EMNLP 2019), the one baseline that is not a setting of MPDL."""
