"""The standard names of GGUF files, by which people ask for a size and tools find a file."""

# The mean bits a weight of llama.cpp's file of each name, for Llama 3.1 8B, from its own table.
WIDTHS = {
    **{"IQ1_S": 2.0, "IQ1_M": 2.15, "IQ2_XXS": 2.38, "IQ2_XS": 2.59, "IQ2_S": 2.74, "IQ2_M": 2.93, "Q2_K_S": 2.97},
    **{"Q2_K": 3.16, "IQ3_XXS": 3.25, "IQ3_XS": 3.5, "Q3_K_S": 3.64, "IQ3_S": 3.66, "IQ3_M": 3.76, "Q3_K_M": 4.0},
    **{"Q3_K_L": 4.3, "IQ4_XS": 4.46, "Q4_K_S": 4.67, "IQ4_NL": 4.68, "Q4_K_M": 4.89, "Q5_K_S": 5.57},
    **{"Q5_K_M": 5.7, "Q6_K": 6.56, "Q8_0": 8.5, "F16": 16.0},
}


def nearest_tag(bits: float) -> str:
    return min(WIDTHS, key=lambda tag: abs(WIDTHS[tag] - bits))
