/* The two documents as text for a terminal, on standard output. */
#pragma once

#include "engine/base/json.h"

void text_print_analysis(const cJSON *analysis);
void text_print_diff(const cJSON *diff);
