package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// The chart's measures, in pixels. Its scale is logarithmic, and ends at chartReach times better or worse than the target.
const (
	chartWidth, rowHeight, barHeight = 760, 26, 14
	targetX, doublingWidth           = 380, 70
	chartReach                       = 4
)

// chart draws each ratio as a bar from its target: to the right if it is met, and otherwise to the left.
func chart(ratios []measure.Ratio) string {
	var svg strings.Builder
	height := (len(ratios) + 2) * rowHeight
	text := func(x float64, y int, anchor, words string) {
		fmt.Fprintf(&svg, "<text x=\"%.0f\" y=\"%d\" text-anchor=\"%s\">%s</text>\n", x, y, anchor, words)
	}
	fmt.Fprintf(&svg, "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" font-family=\"sans-serif\" font-size=\"13\">\n", chartWidth, height)
	svg.WriteString("<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n")
	for i, label := range []string{"4× worse", "2× worse", "target", "2× better", "4× better"} {
		x := float64(targetX + (i-2)*doublingWidth)
		fmt.Fprintf(&svg, "<path d=\"M%.0f %dV%d\" stroke=\"#ccc\"/>\n", x, rowHeight, height-rowHeight/2)
		text(x, rowHeight-8, "middle", label)
	}
	for i, ratio := range ratios {
		margin, colour, verdict := ratio.Value/ratio.Target.Bound, "#2a7ab0", "met"
		if ratio.Target.Upper {
			margin = 1 / margin
		}
		if !ratio.Met {
			colour, verdict = "#d1622b", "missed"
		}
		length, y := doublingWidth*math.Log2(min(max(margin, 1.0/chartReach), chartReach)), (i+2)*rowHeight-8
		text(10, y, "start", ratio.Key)
		fmt.Fprintf(&svg, "<rect x=\"%.0f\" y=\"%d\" width=\"%.0f\" height=\"%d\" fill=\"%s\"/>\n", targetX+min(length, 0), y-barHeight+2, max(math.Abs(length), 1), barHeight, colour)
		text(targetX+2*doublingWidth+20, y, "start", fmt.Sprintf("%s, %s: %s", number(ratio.Value), ratio.Target, verdict))
	}
	return svg.String() + "</svg>\n"
}
