"""What the report says of each score and figure."""

SCORES = {
    "relevance": "How sure a trained judge is that a reply answers its message. Higher is better.",
    "bleu1": "The share of a reply's tokens that the reference has too. Higher is better, if it beats the baselines.",
    "bleu2": "The same for pairs of tokens. Higher is better.",
    "distinct": "How varied the replies are: their different pairs of tokens, for each token. Higher is better.",
    "bert": "The share of replies that a fine-tuned BERT puts in the style that was asked for. Higher is better.",
    "svm": "The share of replies that a linear classifier puts in the style that was asked for. Higher is better.",
    "j": "BLEU-1, counting only the replies that both judges put in the style. Higher is better.",
    "bleu1_lift": "The part of BLEU-1 that comes from fitting the message. Higher is better, and a stock reply gets 0.",
    "copy_rate": "The share of replies that only repeat the message. Lower is better.",
    "sacrebleu": "The usual BLEU of translation, on up to four words in a row. Higher is better.",
}
FIGURES = {
    "held_out": "The loss that the report's opening speaks of. It is that of the held-out style text if the run "
    "has any, and else the sum of the circles in the next plot. Lower is better.",
    "losses": "The losses say how badly the model predicts its training text. Lower is better. The circles are for "
    "held-out text: if they rise while the lines fall, the model is overfitting. The dual losses start later, "
    "and are weighted by the discriminators.",
    "weights": "How far the discriminators trust the text that the model makes for itself. Higher means that it looks "
    "more real. Near 0 it teaches nothing, and near 1 nothing is filtered.",
    "states": "Each point is a text as the forward tower sees it without a tag, reduced to two dimensions by PCA "
    "(the paper's Figure 5). No direction is better. Where the two styles lie apart, the model tells them apart.",
}
