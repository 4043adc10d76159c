// Package spell helps error messages show what a user wrote and guess what they meant.
package spell

import (
	"strconv"
	"strings"
)

const (
	maxQuotedRunes = 80
	// Beyond these a guess costs more than it is worth.
	maxWordBytes  = 64
	maxCandidates = 1000
)

// Quote returns s in double quotes, cut short if it is long, with invisible characters escaped.
func Quote(s string) string {
	runes := 0
	for i := range s {
		if runes++; runes > maxQuotedRunes {
			return strconv.Quote(s[:i]) + "..."
		}
	}
	return strconv.Quote(s)
}

// Nearest returns the candidate of which word is most likely a misspelling, if any is close.
// Letter case is ignored, and of equally close candidates the first wins.
func Nearest(word string, candidates []string) (string, bool) {
	if len(word) > maxWordBytes || len(candidates) > maxCandidates {
		return "", false
	}
	word = strings.ToLower(word)
	best, bestDistance := "", min(len(word)/3, 3)+1
	for _, candidate := range candidates {
		if len(candidate) > maxWordBytes {
			continue
		}
		if d := distance(word, strings.ToLower(candidate)); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	return best, best != ""
}

// distance counts the insertions, deletions, substitutions and swaps of neighbours that turn a into b.
func distance(a, b string) int {
	twoUp, up, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := 1; i <= len(a); i++ {
		twoUp, up, row = up, row, twoUp
		row[0] = i
		for j := 1; j <= len(b); j++ {
			substitution := up[j-1]
			if a[i-1] != b[j-1] {
				substitution++
			}
			row[j] = min(substitution, up[j]+1, row[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				row[j] = min(row[j], twoUp[j-2]+1)
			}
		}
	}
	return row[len(b)]
}
