// Ranks search results as Sphinx does, but with guides before the reference, and the changelog last.
var Scorer = {
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
  score: ([page, title, anchor, description, score]) => {
    if (page.startsWith("guides/") || page.startsWith("getting-started/")) return score + 4;
    if (page === "changelog" || page === "contents") return score - 4;
    return score;
  },
};
